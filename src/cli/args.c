#include "cli/args.h"

const char *args_flag(const struct args *args, const char *name)
{
	for (size_t i = args->flags.count; i-- > 0;)
		if (!strcmp(args->flags.items[i].name, name))
			return args->flags.items[i].value;
	return NULL;
}

const char *args_next(const struct args *args, const char *name, size_t *at)
{
	while (*at < args->flags.count) {
		const struct given_flag *given = &args->flags.items[(*at)++];

		if (!strcmp(given->name, name))
			return given->value;
	}
	return NULL;
}

int parse_device(const char *text, int *ordinal, struct ckptfs_error *err)
{
	uint64_t number = 0;

	if (!strncasecmp(text, "cuda:", strlen("cuda:")))
		TRY(parse_number("--device", text + strlen("cuda:"), 0, 1023, &number, err));
	else if (strcasecmp(text, "cuda") != 0 && strcasecmp(text, "cpu") != 0)
		return error_set(err, EINVAL, "--device: '%s' is not cpu or cuda:N", text);
	*ordinal = strcasecmp(text, "cpu") ? (int)number : DEVICE_CPU;
	return 0;
}
