"""The classes that users see. Each says what a task is and when its result is due."""
