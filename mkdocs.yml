site_name: snugrl
site_description: Deep reinforcement learning on JAX that fits the machine it runs on
# Each page is a file, so the site also opens from the disk.
use_directory_urls: false
hooks: [docs/hooks/site.py]
exclude_docs: hooks/
watch: [README.md, CHANGELOG.md, examples, src]

theme:
  name: material
  font: false  # The site fetches nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections,
             navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            group_by_category: false
            heading_level: 3
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - curriculum.md
      - concepts.md
      - migrating.md
  - How-to:
      - envs.md
      - vector-envs.md
      - jax-envs.md
      - python.md
      - agent.md
      - steering.md
      - reuse.md
      - goals.md
      - data.md
      - runs.md
      - logging.md
      - seeds.md
      - sweeps.md
      - tuning.md
      - publishing.md
      - teams.md
      - policies.md
      - selfplay.md
      - export.md
      - extending.md
      - replay.md
      - memory.md
      - gpus.md
      - learners.md
      - workers.md
      - unattended.md
      - profiling.md
      - troubleshooting.md
  - Algorithms:
      - algorithms/index.md
      - algorithms/ppo.md
      - algorithms/a2c.md
      - REINFORCE (pg): algorithms/pg.md
      - algorithms/impala.md
      - algorithms/dqn.md
      - algorithms/rainbow.md
      - algorithms/pqn.md
      - algorithms/r2d2.md
      - algorithms/ddpg.md
      - algorithms/td3.md
      - algorithms/sac.md
      - algorithms/tqc.md
      - algorithms/dreamer.md
      - algorithms/bc.md
      - algorithms/td3bc.md
      - algorithms/offline-iql.md
      - algorithms/iql.md
      - algorithms/vdn.md
      - algorithms/qmix.md
      - algorithms/shaq.md
      - algorithms/transfqmix.md
      - algorithms/ippo.md
      - algorithms/mappo.md
      - algorithms/masac.md
  - Reference:
      - commands.md
      - settings.md
      - errors.md
      - API:
          - api/snugrl.md
          - api/algorithms.md
          - api/extend.md
          - api/replay.md
      - examples.md
  - Performance: performance.md
  - Project:
      - changelog.md
      - architecture.md
      - contributing.md
