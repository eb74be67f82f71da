/* Checks the CRCs of a catalog whose files torch.save wrote. */
#pragma once

#include "format/audit.h"

int torch_verify(struct audit *audit, struct ckptfs_error *err);
