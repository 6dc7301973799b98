_target_: amnn.adders.truncated
bits: 32
dropped: 4
