load_from:
  - python_module:
      module_name: tile_assets.definitions
