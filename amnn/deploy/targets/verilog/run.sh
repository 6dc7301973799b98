#!/bin/sh
# Runs the test bench of every layer in Icarus Verilog, or of those that are named, such as 000. Stops at a failure.
set -eu
cd "$(dirname "$0")"
simulation=$(mktemp)
trap 'rm -f "$simulation"' EXIT
[ $# -gt 0 ] || set -- [0-9]*
for layer; do
  printf 'layer %s: ' "$layer"
  (cd "$layer" && iverilog -I . -s testbench -o "$simulation" ../testbench.v ../datapath.v ../../*_[0-9]*.v && vvp -N "$simulation" </dev/null)
done
