/* Cells are kept as printable text that ends in a tab; a row ends in a newline and its style. */
#include "view/columns.h"

#define GAP 2
#define WIDEST 100 /* a longer cell sticks out rather than widening every row */

unsigned columns_look_of(FILE *stream)
{
	const char *no_colour = getenv("NO_COLOR"), *terminal = getenv("TERM");

	if (!isatty(fileno(stream)))
		return 0;
	if ((no_colour && *no_colour) || (terminal && !strcmp(terminal, "dumb")))
		return LOOK_FOLD;
	return LOOK_FOLD | LOOK_COLOUR;
}

static size_t characters(const char *text, size_t len)
{
	size_t count = 0;

	for (size_t i = 0; i < len; i++)
		count += (text[i] & 0xc0) != 0x80;
	return count;
}

void columns_text(struct columns *table, const char *text, size_t len)
{
	size_t begin = table->cells.len, *widest = &table->widths[table->column++], width;

	buf_add_printable(&table->cells, text, len);
	if (table->cells.failed)
		return;
	width = characters(table->cells.data + begin, table->cells.len - begin);
	if (width <= WIDEST)
		*widest = MAX(*widest, width);
	buf_puts(&table->cells, "\t");
}

void columns_printf(struct columns *table, const char *format, ...)
{
	va_list args;

	table->scratch.len = 0;
	va_start(args, format);
	buf_vprintf(&table->scratch, format, args);
	va_end(args);
	columns_text(table, table->scratch.data, table->scratch.len);
}

void columns_end_row(struct columns *table, enum row_style style)
{
	buf_add(&table->cells, (char[]){ '\n', (char)style }, 2);
	table->column = 0;
}

void columns_heading(struct columns *table, const char *titles)
{
	for (const char *end;; titles = end + 1) {
		end = strchrnul(titles, '\t');
		columns_text(table, titles, (size_t)(end - titles));
		if (!*end)
			break;
	}
	columns_end_row(table, ROW_HEADING);
}

static void print_cells(const struct columns *table, const char *cell, const char *row_end,
			struct buf *out)
{
	size_t owed = 0; /* spaces, written only if text follows */

	for (size_t column = 0; cell < row_end; column++) {
		size_t len = strcspn(cell, "\t"), width = table->widths[column];
		size_t spare = width - MIN(width, characters(cell, len));
		size_t before = table->align[column] == 'r' ? spare : 0;

		owed += before;
		if (len) {
			char *spaces = buf_extend(out, owed);

			if (spaces)
				memset(spaces, ' ', owed);
			buf_add(out, cell, len);
			owed = 0;
		}
		owed += spare - before + GAP;
		cell += len + 1;
	}
}

int columns_print(const struct columns *table, struct buf *out, struct ckptfs_error *err)
{
	static const char *const colours[] = { [ROW_HEADING] = "\033[1m",
					       [ROW_FAINT] = "\033[2m",
					       [ROW_GOOD] = "\033[32m",
					       [ROW_BAD] = "\033[31m" };

	TRY(buf_check(&table->cells, err));
	TRY(buf_check(&table->scratch, err));
	for (size_t at = 0; at < table->cells.len;) {
		const char *row = table->cells.data + at, *end = strchr(row, '\n');
		const char *colour = table->look & LOOK_COLOUR ? colours[(int)end[1]] : NULL;

		buf_puts(out, colour ? colour : "");
		print_cells(table, row, end, out);
		buf_puts(out, colour ? "\033[0m\n" : "\n");
		at += (size_t)(end - row) + 2;
	}
	return buf_check(out, err);
}

void columns_free(struct columns *table)
{
	buf_free(&table->cells);
	buf_free(&table->scratch);
}
