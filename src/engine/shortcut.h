/* The ways from a block's file to its destinations that leave nothing in the pool. */
#pragma once

#include "engine/block.h"

/* 1 if one of them carried the block, 0 if it must go through a slot of its own. */
int shortcut_try(struct block *block);
