_target_: amnn.multipliers.kulkarni
bits: 8
signed: false
