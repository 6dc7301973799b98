defaults:
  - default
  - _self_

scheme: affine
block: null
