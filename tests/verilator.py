"""Lints an exported bench in Verilator, under its default flags."""

import subprocess


def verilator_lint(export_folder, *options):
    """Returns Verilator's exit status and its warnings for the bench of the export's first layer."""
    files = ["../testbench.v", "../datapath.v", *export_folder.glob("*_[0-9]*.v")]
    command = ["verilator", "--lint-only", "--timing", *options, *files]
    ended = subprocess.run(command, cwd=export_folder / "bench/000", capture_output=True, text=True)
    return ended.returncode, ended.stderr
