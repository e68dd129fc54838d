// Every kernel, written once, for an instruction set that has defined the operations of vectors.h.

#define KERNEL(name, Arguments) EXPORTED void VARIANT(name)(const Arguments *a)

// Each may use those before it.
#include "arithmetic.h"
#include "conversions.h"
#include "hadamard.h"
#include "panels.h"
#include "packed.h"
#include "rows.h"
#include "matmul.h"
#include "grid_matmul.h"
#include "elementwise.h"
#include "rotate_and_cache.h"
#include "attention.h"
#include "latent.h"
#include "delta.h"
#include "router.h"
#include "row_major.h"
#include "add_product.h"
#include "experts.h"
#include "pointwise.h"
#include "quantize.h"
#include "quantize_grid.h"
#include "all_reduce.h"
