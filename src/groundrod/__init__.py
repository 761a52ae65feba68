"""Your work goes in `tasks`; `runtime` plans, launches and records it."""
