libcore_la_SOURCES += \
	src/recipe/config.c \
	src/recipe/config.h \
	src/recipe/megatron.c \
	src/recipe/megatron.h \
	src/recipe/models.c \
	src/recipe/models.h \
	src/recipe/recipe.c \
	src/recipe/recipe.h \
	src/recipe/ties.c \
	src/recipe/ties.h \
	src/recipe/trainers.c \
	src/recipe/trainers.h \
	src/recipe/weights.c \
	src/recipe/weights.h \
	src/recipe/wrappers.c \
	src/recipe/wrappers.h

EXTRA_DIST += tests/recipes
