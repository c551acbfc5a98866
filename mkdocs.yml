site_name: tensorreplay
site_description: TensorDict-native replay buffers for PyTorch
strict: true

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

nav:
  - Quick start: index.md
  - Coming from:
      - TorchRL: migrating.md
      - Gymnasium, SB3 or CleanRL: gymnasium.md
      - Robot data: robots.md
      - Language models: language-models.md
  - Guide:
      - buffers.md
      - rows.md
      - priorities.md
      - trajectories.md
      - ensembles.md
      - choosing-rows.md
      - memory.md
      - devices.md
  - Saving and importing:
      - checkpoints.md
      - datasets.md
      - command-line.md
  - Many actors:
      - processes.md
      - scaling.md
  - Special buffers:
      - multi-agent.md
      - top-k.md
      - rollout-states.md
  - Reference:
      - api.md
      - performance.md
      - results.md
      - limits.md
      - failures.md
      - checkpoint-format.md
  - Development:
      - extending.md
      - architecture.md
      - contributing.md
      - benchmarks.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

hooks:
  - scripts/api_reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/api_reference.py]
            docstring_options:
              warnings: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
