from tile_assets._src.cli.main import main

if __name__ == "__main__":
    main(prog_name="tile-assets")
