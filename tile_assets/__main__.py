from tile_assets._src.cli.main import run

if __name__ == "__main__":
    run()
