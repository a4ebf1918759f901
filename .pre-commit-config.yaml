repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: uv run --group test --group lint .ci/lint
        language: system
        types_or: [python, markdown, toml]
        pass_filenames: false
