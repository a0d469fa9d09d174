# The site's sidebar. A page that is missing here fails scripts/docs.
root: README
subtrees:
  - caption: Starting
    entries:
      - file: docs/install
      - file: docs/choosing
      - file: docs/troubleshooting
      - file: docs/glossary
  - caption: Guides
    entries:
      - glob: notebooks/*
  - caption: Converting
    entries:
      - file: docs/shapes
      - file: docs/pipelines
      - file: docs/fallback
      - file: docs/control-flow
      - file: docs/onnx
      - file: docs/torch2trt
  - caption: Trusting it
    entries:
      - file: docs/accuracy
      - file: docs/guarantees
      - file: docs/after-conversion
      - file: docs/refitting
  - caption: Making it fast
    entries:
      - file: docs/dashboard
      - file: docs/kernels
      - file: docs/quantisation
      - file: docs/tuning
      - file: docs/gpus
  - caption: Shipping
    entries:
      - file: docs/deployment
      - file: docs/triton
  - caption: Looking up
    entries:
      - file: docs/reference
      - file: docs/magics
      - file: docs/command-line
      - file: docs/supported-ops
      - file: CHANGELOG
  - caption: Working on nbtrt
    entries:
      - file: CONTRIBUTING
      - file: docs/architecture
      - file: docs/methods
      - file: docs/engines
      - file: docs/file-format
      - file: docs/benchmarks
