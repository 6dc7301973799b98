_target_: amnn.multipliers.mitchell
bits: 8
signed: false
