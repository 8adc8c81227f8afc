"""Pure builders for what runs beside the driver, and for the integrations."""
