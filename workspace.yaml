load_from:
  - python_module:
      module_name: tile_assets.definitions
      location_name: tile_assets
