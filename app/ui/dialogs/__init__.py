"""The dialogs. Each is opened, never exec'd: a nested event loop would stall every other task."""
