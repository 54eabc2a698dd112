# Old names
from tracelang.compiler.frontend.base.columns import grouping as grouping

# End of old names
