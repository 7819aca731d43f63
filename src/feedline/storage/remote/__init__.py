"""Files behind a URL. Every request is a task on fsspec's event loop, so many run at once and any can be cancelled."""
