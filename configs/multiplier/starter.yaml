# @package _global_
# The table that a run learns if you choose no multiplier. Any change to it counts as a choice, and holds it fixed.
multiplier: &starter
  _target_: amnn.multipliers.truncated
  bits: 4
  columns: 3
  signed: false
starter_multiplier: *starter
