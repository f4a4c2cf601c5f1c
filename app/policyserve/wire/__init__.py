"""The forms that client and server share: observations, steps, job options and msgpack."""
