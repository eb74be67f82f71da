#include "base/box.h"

#include <ctype.h>

void box_set(struct box *box, int ndim, const int64_t *start, const int64_t *size)
{
	box->ndim = ndim;
	for (int d = 0; d < ndim; d++) {
		box->start[d] = start ? start[d] : 0;
		box->size[d] = size[d];
	}
}

uint64_t box_volume(int ndim, const int64_t *size)
{
	uint64_t volume = 1;

	for (int d = 0; d < ndim; d++)
		volume *= (uint64_t)size[d];
	return volume;
}

bool box_fits(int ndim, const int64_t *start, const int64_t *size, const int64_t *shape)
{
	for (int d = 0; d < ndim; d++)
		if (start[d] < 0 || size[d] < 0 || start[d] > shape[d] ||
		    size[d] > shape[d] - start[d])
			return false;
	return true;
}

void ckptfs_shard(int64_t extent, int64_t part, int64_t parts, int64_t *start, int64_t *size)
{
	int64_t each = parts > 0 ? (int64_t)div_up((uint64_t)extent, (uint64_t)parts) : 0;

	if (__builtin_mul_overflow(each, part, start) || *start > extent)
		*start = extent;
	*size = MIN(each, extent - *start);
}

/* Reads digits, if there are any. A number too large for any tensor saturates. */
static bool take_number(const char **text, int64_t *value)
{
	char *end;

	if (!isdigit((unsigned char)**text))
		return false;
	*value = strtoll(*text, &end, 10);
	*text = end;
	return true;
}

static int take_term(const char **text, int64_t extent, int64_t *start, int64_t *size)
{
	int64_t first = 0, second = extent;
	bool has_first;

	*text += strspn(*text, " ");
	has_first = take_number(text, &first);
	if (**text == ':') {
		++*text;
		take_number(text, &second);
		*start = first;
		*size = second - first;
		return first <= second && second <= extent ? 0 : -ERANGE;
	}
	if (!has_first || strncmp(*text, "of", 2) != 0)
		return -EINVAL;
	*text += 2;
	if (!take_number(text, &second))
		return -EINVAL;
	ckptfs_shard(extent, first, second, start, size);
	return first < second ? 0 : -ERANGE;
}

int box_parse(struct box *box, const char *text, int ndim, const int64_t *shape,
	      struct ckptfs_error *err)
{
	const char *at = text;

	box_set(box, ndim, NULL, shape);
	if (!strcmp(text, ":"))
		return 0;
	for (int d = 0; d < ndim; d++) {
		int rc = take_term(&at, shape[d], &box->start[d], &box->size[d]);

		if (rc == -ERANGE)
			return error_set(err, ERANGE,
					 "box '%s' lies outside dimension %d, of size %" PRId64,
					 text, d, shape[d]);
		if (rc < 0 || (*at && *at != ','))
			return error_set(err, EINVAL,
					 "box '%s': each term must be START:STOP or KofN", text);
		if (!*at++)
			return 0;
	}
	return error_set(err, ERANGE, "box '%s' has more terms than the tensor's %d dimensions",
			 text, ndim);
}

void box_format(struct buf *out, int ndim, const int64_t *start, const int64_t *size)
{
	if (!ndim)
		buf_puts(out, ":");
	for (int d = 0; d < ndim; d++)
		buf_printf(out, "%s%" PRId64 ":%" PRId64, d ? "," : "", start[d],
			   start[d] + size[d]);
}

uint64_t box_part(const struct box *box, uint64_t from, uint64_t limit, struct box *part)
{
	uint64_t volume = 1;
	bool whole = true; /* the part spans every dimension after d */

	part->ndim = box->ndim;
	for (int d = box->ndim - 1; d >= 0; d--) {
		uint64_t extent = (uint64_t)box->size[d], index = from % extent;
		uint64_t count = whole ? MIN(extent - index, MAX(limit / volume, 1)) : 1;

		part->start[d] = box->start[d] + (int64_t)index;
		part->size[d] = (int64_t)count;
		whole = whole && count == extent;
		volume *= count;
		from /= extent;
	}
	return volume;
}
