"""In any process that has opted in: every change to Ray, and switching them on and off."""
