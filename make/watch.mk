# make status-image   remakes docs/images/status.png, from a toy run in headless Chromium

.PHONY: status-image watch-tools
test-python: watch-tools

# Installing Debian 12's or Ubuntu 22.04's prometheus would start a server, so it is only unpacked.
build/tools/promtool:
	@mkdir -p $(@D)/unpacked
	@if command -v promtool >/dev/null; then ln -sf "$$(command -v promtool)" $@; else \
		echo "Unpacking promtool into $(@D)" && cd $(@D)/unpacked && \
		fetch() { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; } && \
		{ fetch || { $$([ "$$(id -u)" = 0 ] || echo sudo) apt-get update -qq; fetch; }; } && \
		dpkg-deb --fsys-tarfile *.deb | tar -x ./usr/bin/promtool && mv usr/bin/promtool ..; fi
	@rm -rf $(@D)/unpacked

watch-tools: build/tools/promtool
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
		command -v google-chrome >/dev/null || $(INSTALL) chromium fonts-liberation

status-image: all watch-tools $(VENV)/dev-installed
	PYTHONPATH=python $(PYTHON) tests/helpers/status_image.py docs/images/status.png
