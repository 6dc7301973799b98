_target_: amnn.multipliers.perforated
bits: 8
rows: 2
first: 0
signed: false
