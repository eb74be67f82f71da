#include "view/terms.h"

/* snprintf would take most of the time of listing a large checkpoint. */
void add_terms(struct buf *out, int count, const int64_t *terms, const char *separator)
{
	for (int i = 0; i < count; i++) {
		char digits[20], *end = digits + sizeof(digits), *at = end;

		for (int64_t rest = terms[i]; rest || at == end; rest /= 10)
			*--at = (char)('0' + rest % 10);
		if (i)
			buf_puts(out, separator);
		buf_add(out, at, (size_t)(end - at));
	}
}
