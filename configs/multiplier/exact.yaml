_target_: amnn.multipliers.exact
bits: 8
signed: false
