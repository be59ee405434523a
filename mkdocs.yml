site_name: msaf_skip
site_description: Find a song's sections, from its audio or from its listeners' skips.

# The site's root is the repository's, so the same links work in a clone and on the site.
docs_dir: .
site_dir: site
# Of the root, only these go in. assets/ is the theme's.
exclude_docs: |
  *
  !/assets/**
  !/README.md
  !/CHANGELOG.md
  !/CONTRIBUTING.md
  !/docs/**
  !/examples/*.py
  !/msaf_skip/**/*.py
  !/msaf_skip/weights/MODEL_CARD.md
use_directory_urls: false # The pages open from disk

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - same-dir
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # Read the source, so that the build needs no dependency
            docstring_style: numpy
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: README.md
  - docs/installing.md
  - Tutorials:
      - docs/for-developers.md
      - docs/for-researchers.md
      - docs/for-analysts.md
  - Songs:
      - docs/segmenting.md
      - docs/beats.md
      - docs/report.md
      - docs/msaf.md
  - Research:
      - docs/importing.md
      - docs/table1.md
      - docs/reproducing.md
      - docs/training.md
  - Listeners:
      - docs/logs.md
      - docs/skip-profiles.md
      - docs/losses.md
      - docs/behavior.md
      - docs/sessions.md
      - docs/clusters.md
  - Reference:
      - docs/api.md
      - docs/cli.md
      - docs/formats.md
      - docs/glossary.md
      - CHANGELOG.md
  - Background:
      - docs/models.md
      - msaf_skip/weights/MODEL_CARD.md
      - docs/results.md
      - docs/speed.md
      - docs/architecture.md
      - CONTRIBUTING.md
