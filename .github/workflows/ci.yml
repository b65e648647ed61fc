name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    # Weekly, since `pip install .` takes each dependency's newest release.
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # The slow tests clone this checkout, and read the released lessons from its history.
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # For the oldest and the newest PyTorch.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: bash .ci/run
      - uses: actions/upload-pages-artifact@v5
        with:
          path: build/site
      - run: .venv/bin/python -m tools.build_colab build/colab
      - uses: actions/upload-artifact@v6
        with:
          name: colab
          path: build/colab

  # What a learner and a contributor run there, on the oldest and the newest Python.
  laptops:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
        python: ["3.10", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # -rs lists each test that was skipped, such as those that find no browser on PATH.
      - run: python run.py test -rs

  # Needs Settings > Pages > Source set to "GitHub Actions".
  publish:
    if: github.ref == 'refs/heads/main' && github.event_name != 'pull_request'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5

  # Colab opens a notebook from a branch. This one has a single commit, which each run replaces.
  colab:
    if: github.ref == 'refs/heads/main' && github.event_name != 'pull_request'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      # For the remote, and its token.
      - uses: actions/checkout@v6
      - run: git switch --orphan colab
      - uses: actions/download-artifact@v7
        with:
          name: colab
      - run: |
          git add --all
          git -c user.name="github-actions[bot]" \
            -c user.email="41898282+github-actions[bot]@users.noreply.github.com" \
            commit --message "Build the Colab edition of $GITHUB_SHA"
          git push --force origin colab
