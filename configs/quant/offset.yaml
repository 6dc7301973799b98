defaults:
  - default
  - _self_

scheme: offset
block: null
