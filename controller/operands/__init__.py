"""What runs beside the driver, such as plugins and monitors, and the pods that use what they offer."""
