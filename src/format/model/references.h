/* The files that a model's configs and code name. Nothing here runs code or opens a file. */
#pragma once

#include "base/error.h"

enum reference {
	REFERENCE_FILE,	    /* relative to the file that names it */
	REFERENCE_TOP_FILE, /* relative to the model's folder */
	REFERENCE_MODULE,   /* the folder of a sentence-transformers module */
};

/* `path` is as the file has it, so it may not exist or may lead anywhere. */
typedef int (*reference_fn)(void *arg, enum reference kind, const char *path);

#define REFERENCES_DAMAGED 1

/* `name` is a file's last component. */
bool may_have_references(const char *name);
/* Uses up `text`. Passes on a failure of `found`; REFERENCES_DAMAGED comes with a `fault`. */
int references_find(const char *name, struct buf *text, reference_fn found, void *arg,
		    struct ckptfs_error *fault);
