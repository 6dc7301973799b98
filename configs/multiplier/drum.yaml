_target_: amnn.multipliers.drum
bits: 8
kept: 4
signed: false
