_target_: amnn.multipliers.truncated_mantissa
numbers: float8_e4m3fn
kept: 2
