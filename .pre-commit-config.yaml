# `make hooks` installs these. They run the tools in .venv, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude --fix
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(nkilib/|stubs/|pyproject\.toml$)
        pass_filenames: false
      - id: nkilib-check
        name: nkilib check
        entry: sh -c 'for nki in 0.5 0.6 0.7; do .venv/bin/python -m nkilib check --nki $nki || exit 1; done'
        language: system
        files: ^nkilib/(kernels|experimental|check)/
        pass_filenames: false
