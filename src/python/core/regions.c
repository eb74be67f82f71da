/* Sets of strided regions of memory, which answer whether another region meets one of theirs. */
#include "core.h"

#include <search.h>

#define REGIONS_CAPSULE "ckptfs.regions"
/* A cluster with more regions is taken to be solid, so that no question takes long. */
#define MOST_MEMBERS 1024

struct reach {
	uint64_t begin, end;
};

/* Each byte lies less than `width` after a multiple of `pitch`, counted from the span's start. */
struct region {
	struct reach span;
	uint64_t width, pitch;
};

/* Regions whose spans overlap, as do those of the columns of a matrix. */
struct cluster {
	struct reach span;
	bool solid;
	ARRAY(struct region) members;
};

struct regions {
	void *tree; /* of clusters, whose spans are disjoint */
};

static int compare_spans(const void *left, const void *right)
{
	const struct reach *a = left, *b = right;

	return a->end <= b->begin ? -1 : b->end <= a->begin;
}

static struct cluster *any_within(const struct regions *regions, struct reach span)
{
	struct cluster **found = tfind(&span, &regions->tree, compare_spans);

	return found ? *found : NULL;
}

static uint64_t gcd(uint64_t a, uint64_t b)
{
	return b ? gcd(b, a % b) : a;
}

static bool overlap(const struct region *a, const struct region *b)
{
	uint64_t pitch = gcd(a->pitch, b->pitch), gap;

	if (compare_spans(&a->span, &b->span))
		return false;
	if (!pitch)
		return true;
	gap = (b->span.begin % pitch + pitch - a->span.begin % pitch) % pitch;
	return gap < a->width || gap + b->width > pitch;
}

/* Looks at the clusters that reach into `span`. */
static bool meets(const struct regions *regions, const struct region *region, struct reach span)
{
	const struct cluster *cluster = span.begin < span.end ? any_within(regions, span) : NULL;

	if (!cluster)
		return false;
	if (cluster->solid)
		return true;
	for (size_t i = 0; i < cluster->members.count; i++)
		if (overlap(region, &cluster->members.items[i]))
			return true;
	return meets(regions, region, (struct reach){ span.begin, cluster->span.begin }) ||
	       meets(regions, region, (struct reach){ cluster->span.end, span.end });
}

static void cluster_free(void *arg)
{
	struct cluster *cluster = arg;

	free(cluster->members.items);
	free(cluster);
}

static void cluster_take(struct cluster *cluster, const struct region *region)
{
	struct region *member = NULL;

	if (!cluster->solid && cluster->members.count < MOST_MEMBERS)
		member = ARRAY_PUSH(&cluster->members);
	if (member)
		*member = *region;
	else
		cluster->solid = true;
}

static bool add(struct regions *regions, const struct region *region)
{
	struct cluster *cluster = calloc(1, sizeof(*cluster)), *other;

	if (!cluster)
		return false;
	cluster->span = region->span;
	cluster_take(cluster, region);
	while ((other = any_within(regions, region->span))) {
		tdelete(other, &regions->tree, compare_spans);
		cluster->span.begin = MIN(cluster->span.begin, other->span.begin);
		cluster->span.end = MAX(cluster->span.end, other->span.end);
		cluster->solid |= other->solid;
		for (size_t i = 0; i < other->members.count; i++)
			cluster_take(cluster, &other->members.items[i]);
		cluster_free(other);
	}
	if (tsearch(cluster, &regions->tree, compare_spans))
		return true;
	cluster_free(cluster);
	return false;
}

static void free_capsule(PyObject *capsule)
{
	struct regions *regions = PyCapsule_GetPointer(capsule, REGIONS_CAPSULE);

	tdestroy(regions->tree, cluster_free);
	free(regions);
}

static PyObject *regions_new(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
	struct regions *regions = calloc(1, sizeof(*regions));
	PyObject *capsule;

	if (!regions)
		return PyErr_NoMemory();
	capsule = PyCapsule_New(regions, REGIONS_CAPSULE, free_capsule);
	if (!capsule)
		free(regions);
	return capsule;
}

/* The set, then an array's address, shape, strides in items, item size, and perhaps a flag. */
static struct regions *parse(PyObject *args, struct region *region, int *apart)
{
	unsigned long long address, item_size;
	struct dims shape, strides;
	struct copy layout;
	PyObject *capsule;

	if (!PyArg_ParseTuple(args, "OKO&O&K|p", &capsule, &address, to_dims, &shape, to_dims,
			      &strides, &item_size, apart) ||
	    !dims_to_copy(&layout, &shape, &strides, &strides, item_size))
		return NULL;
	*region = (struct region){ .span = { address, address } };
	if (copy_bytes(&layout)) {
		copy_simplify(&layout, BY_SOURCE);
		region->span.end += copy_source_span(&layout) + item_size;
		region->width = copy_take_row(&layout) * item_size;
		for (int d = 0; d < layout.ndim; d++)
			region->pitch = gcd(region->pitch, layout.dims[d].from);
	}
	return PyCapsule_GetPointer(capsule, REGIONS_CAPSULE);
}

static PyObject *regions_meet(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct region region;
	const struct regions *regions = parse(args, &region, &(int){ 0 });

	return regions ? PyBool_FromLong(meets(regions, &region, region.span)) : NULL;
}

static PyObject *regions_add(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct region region;
	int apart = 0;
	struct regions *regions = parse(args, &region, &apart);

	if (!regions)
		return NULL;
	if (apart && meets(regions, &region, region.span))
		return Py_NewRef(Py_False);
	return !region.width || add(regions, &region) ? Py_NewRef(Py_True) : PyErr_NoMemory();
}

PyMethodDef regions_functions[] = {
	{ "regions_new", regions_new, METH_NOARGS, NULL },
	{ "regions_meet", regions_meet, METH_VARARGS, NULL },
	{ "regions_add", regions_add, METH_VARARGS, NULL },
	{ 0 },
};
