name: Benchmarks

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      # This is the pull request merged into its base, which is therefore the first parent.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -e ".[benchmark]"
      - name: Compare with the base
        shell: bash # With pipefail, so that a regression fails the job.
        run: python -m benchmarks.compare HEAD^1 | tee table.md "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: table
          path: table.md

  # A job of its own, so that no code of the pull request runs beside a token that can write.
  # Pull requests from forks get no such token: their table is in the summary of the run.
  comment:
    needs: compare
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: table
      - name: Post the table
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          if [ -s table.md ]; then
            gh pr comment "$NUMBER" --body-file table.md --edit-last --create-if-none
          fi
