/* Tables for people: aligned, safe on a terminal, and coloured only on one. */
#pragma once

#include <stdio.h>

#include "base/buf.h"
#include "base/error.h"

#define MAX_COLUMNS 16

enum columns_look {
	LOOK_COLOUR = 1,
	LOOK_FOLD = 2, /* a long list may be folded: see view/fold.h */
};

/* Both for a terminal, less colour under NO_COLOR or TERM=dumb; neither for a file or pipe. */
unsigned columns_look_of(FILE *stream);

enum row_style { ROW_PLAIN, ROW_HEADING, ROW_FAINT, ROW_GOOD, ROW_BAD };

/* Set `align` and `look`, and zero the rest. Running out of memory is reported when printing. */
struct columns {
	const char *align; /* 'l' or 'r' for each column */
	unsigned look;
	/* private */
	struct buf cells, scratch;
	size_t widths[MAX_COLUMNS], column;
};

/* These add a cell, which may hold any bytes, to the current row. */
void columns_text(struct columns *table, const char *text, size_t len);
void columns_printf(struct columns *table, const char *format, ...) PRINTF_LIKE(2, 3);
/* Ends the row, which may be short of cells. */
void columns_end_row(struct columns *table, enum row_style style);
/* A whole row of titles, separated by tabs. */
void columns_heading(struct columns *table, const char *titles);

/* Appends the table. */
int columns_print(const struct columns *table, struct buf *out, struct ckptfs_error *err);
void columns_free(struct columns *table);
