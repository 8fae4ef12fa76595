# Takes the stack that is named after the env's family, if there is one.
