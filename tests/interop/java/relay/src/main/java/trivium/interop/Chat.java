package trivium.interop;

import java.security.Principal;
import org.springframework.messaging.handler.annotation.DestinationVariable;
import org.springframework.messaging.handler.annotation.Header;
import org.springframework.messaging.handler.annotation.MessageMapping;
import org.springframework.messaging.handler.annotation.SendTo;
import org.springframework.messaging.simp.SimpMessagingTemplate;
import org.springframework.messaging.simp.annotation.SendToUser;
import org.springframework.stereotype.Controller;

/** Messages that the application itself sends, all over the relay's system connection. */
@Controller
class Chat {
    private final SimpMessagingTemplate template;

    Chat(SimpMessagingTemplate template) {
        this.template = template;
    }

    @MessageMapping("/say")
    @SendTo("/topic/rooms/lobby")
    String broadcast(String text, Principal user) {
        return user.getName() + ": " + text;
    }

    @MessageMapping("/whisper/{name}")
    void sendToUser(@DestinationVariable("name") String name, String text) {
        template.convertAndSendToUser(name, "/exchange/amq.direct/whispers", text);
    }

    @MessageMapping("/session")
    @SendToUser(destinations = "/queue/answers", broadcast = false)
    String getSessionId(@Header("simpSessionId") String id) {
        return id;
    }
}
