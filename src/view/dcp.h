/* A checkpoint as the folder that dcp.save would write. */
#pragma once

#include "view/view.h"

/* This reads the values. The views need `arena`, and the folder is to be freed in any case. */
int view_dcp(struct engine *engine, const struct catalog *catalog, struct arena *arena,
	     struct view_folder *folder, struct ckptfs_error *err);
