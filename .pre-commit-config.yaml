# The hooks run the tools of the `lint` extra, as CI does, so commit with that environment active.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(h|cc|cuh)$
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(jaxops|flax_layers)/.*\.py$
        pass_filenames: false
