_target_: amnn.adders.wrapping
bits: 32
