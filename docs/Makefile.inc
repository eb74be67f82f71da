MAN_PAGES = docs/man/ckptfs.1 docs/man/ioctl_ckptfs.2 docs/man/libckptfs.3 docs/man/mount.ckptfs.8

if HAVE_SCDOC
man_MANS = $(MAN_PAGES)
endif

$(MAN_PAGES): %: %.scd
	$(AM_V_GEN)$(MKDIR_P) $(@D) && scdoc <$< >$@.tmp && mv $@.tmp $@

dist_doc_DATA = $(wildcard $(srcdir)/docs/*.md $(srcdir)/docs/*.svg)
EXTRA_DIST += $(MAN_PAGES:=.scd) tests/docs
CLEANFILES += $(MAN_PAGES)
