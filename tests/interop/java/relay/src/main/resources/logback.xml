<!-- Logs go to stderr, because the tests read stdout. -->
<configuration>
  <appender name="stderr" class="ch.qos.logback.core.ConsoleAppender">
    <target>System.err</target>
    <encoder>
      <pattern>%level %logger{0}: %msg %replace(%rootException{0}){'\s+', ' '}%n%nopex</pattern>
    </encoder>
  </appender>
  <root level="WARN">
    <appender-ref ref="stderr"/>
  </root>
</configuration>
