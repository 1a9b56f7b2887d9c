site_name: jaxcond
site_description: Run a formula of learning theory against the real computation
strict: true
# So that the built pages also open straight from the disk.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    primary: blue grey

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

extra_css: [manual.css]
hooks: [docs/mathml.py]

markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # The docstrings are plain Markdown.
            docstring_style: null
            heading_level: 2
            group_by_category: false
            members_order: source
            filters: ["!^_", "!^(of|panels|tables)$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Start:
      - index.md
      - which_check.md
      - glossary.md
  - Wide networks:
      - ntk.md
      - ntk_models.md
      - ntk_sweeps.md
      - monitor.md
      - scaling.md
      - kernels.md
      - layers.md
      - ensembles.md
      - neural_tangents.md
  - Other results:
      - deep_linear.md
      - policy.md
      - boltzmann.md
      - mds.md
      - conjoint.md
      - readout.md
      - probes.md
  - Running jaxcond:
      - reports.md
      - files.md
      - scale.md
  - Reference:
      - api/jaxcond.md
      - api/ntk.md
      - api/scaling.md
      - api/nn.md
      - api/deep_linear.md
      - api/policy.md
      - api/boltzmann.md
      - api/mds.md
      - api/conjoint.md
      - api/readout.md
      - api/probes.md
      - api/files.md
  - The project:
      - calibration.md
      - benchmarks.md
      - architecture.md
