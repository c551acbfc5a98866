site_name: tensorreplay
site_description: TensorDict-native replay buffers for PyTorch
strict: true

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

nav:
  - Quick start: index.md
  - Guide:
      - buffers.md
      - gymnasium.md
      - sb3.md
      - inputs.md
      - reading.md
      - priorities.md
      - ensembles.md
      - trajectories.md
      - windows.md
      - mixtures.md
      - ragged.md
      - language-models.md
      - writing-back.md
      - choosing-rows.md
      - watching.md
      - memory.md
      - devices.md
      - migrating.md
  - Saving and loading:
      - checkpoints.md
      - checkpoint-format.md
      - failures.md
      - datasets.md
      - lerobot.md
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
      - limits.md
  - Development:
      - architecture.md
      - extending.md
      - contributing.md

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
            extensions: ["scripts/api_reference.py:FenceExamples"]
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
