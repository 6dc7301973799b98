// Lets Python check the structs of the gate-level library.
#include "records.h"

#include "../binding.h"
