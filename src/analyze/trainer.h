/* What a step of transformers' Trainer needs beside its weights, to be resumed. */
#pragma once

#include "format/format.h"

/* If the folder is such a step, appends a sentence to `gaps` for each file that it lacks. */
int trainer_check(const struct listing *folder, struct string_list *gaps, struct ckptfs_error *err);
