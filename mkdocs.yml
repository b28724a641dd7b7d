site_name: rankfold
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            docstring_options: { warn_missing_types: false }
validation:
  omitted_files: warn
  anchors: warn
nav:
  - First result: index.md
  - Choosing a method: choosing.md
  - Gallery: gallery.md
  - Guides:
      - Completing a matrix: completion.md
      - Weights, yes/no and counts: losses.md
      - Arrays and complex entries: arrays.md
      - Filling tables: tables.md
      - Kinds of column: columns.md
      - Files and fill: files.md
      - Large tables: large-tables.md
      - Recommendations: ratings.md
      - Serving them: serving.md
      - Implicit feedback: clicks.md
      - The report: report.md
      - Robust PCA: robust.md
      - Matrix sensing: sensing.md
      - Streaming PCA: streaming.md
      - On a GPU: gpu.md
      - Beyond memory and one machine: scale.md
  - Methods:
      - The default solver: solver.md
      - The published methods: methods.md
      - Alecton: alecton.md
      - Reproducing the papers: reproduce.md
  - Reference:
      - Python: reference.md
      - Saved files: formats.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
