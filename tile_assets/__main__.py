from tile_assets._cli.main import main

if __name__ == "__main__":
    main(prog_name="tile-assets")
